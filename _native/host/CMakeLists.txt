# The libraries of `aiotbrdma run`, as far as the system's headers are there to match.
include(CheckCSourceCompiles)
find_file(ibverbs_header infiniband/verbs.h)
find_file(rdmacm_header rdma/rdma_cma.h)
find_library(system_ibverbs ibverbs)
find_library(system_rdmacm rdmacm)
check_c_source_compiles("#include <infiniband/verbs.h>
    int main(void) { return IBV_FORK_UNNEEDED + sizeof &ibv_query_qp_data_in_order; }" verbs_is_recent)
if(NOT ibverbs_header OR NOT system_ibverbs OR NOT verbs_is_recent)
    return()
endif()

set(destination aiotbrdma/libibverbs)
file(CONFIGURE OUTPUT alias.c CONTENT "typedef int nothing;\n")

function(add_drop_in name)
    set(directory ${CMAKE_SOURCE_DIR}/_native/lib${name})
    file(GLOB sources CONFIGURE_DEPENDS ${directory}/*.c)
    add_custom_command(
        OUTPUT ${name}-unsupported.c ${name}-versions.map
        COMMAND Python::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/exports.py ${directory}/symbols.toml
                ${name} ${CMAKE_NM} ${system_${name}} ${${name}_header} ${sources}
        DEPENDS exports.py ${directory}/symbols.toml ${sources})
    add_library(${name} SHARED ${sources} ${name}-unsupported.c ${ARGN})
    target_link_libraries(${name} PRIVATE strict Threads::Threads)
    # Its threads outlive a dlclose.
    target_link_options(${name} PRIVATE -Wl,-z,nodelete,-z,defs,-Bsymbolic
                        -Wl,--version-script=${CMAKE_CURRENT_BINARY_DIR}/${name}-versions.map)
    set_target_properties(${name} PROPERTIES SUFFIX .so.1 INSTALL_RPATH $ORIGIN)

    # For programs that dlopen the name without a number. A wheel cannot hold a link.
    add_library(${name}_alias SHARED ${CMAKE_CURRENT_BINARY_DIR}/alias.c)
    target_link_libraries(${name}_alias PRIVATE -Wl,--no-as-needed ${name})
    set_target_properties(${name}_alias PROPERTIES OUTPUT_NAME ${name} INSTALL_RPATH $ORIGIN)
    install(TARGETS ${name} ${name}_alias DESTINATION ${destination})
endfunction()

add_drop_in(ibverbs calls.c host.c requests.c)
target_link_libraries(ibverbs PRIVATE engine)
target_compile_definitions(ibverbs PRIVATE AIOTBRDMA_VERSION="${SKBUILD_PROJECT_VERSION}")

if(rdmacm_header AND system_rdmacm)
    add_drop_in(rdmacm)
    target_include_directories(rdmacm PRIVATE ${CMAKE_SOURCE_DIR}/_native/include)
    target_link_libraries(rdmacm PRIVATE ibverbs)
endif()

add_library(device-files SHARED device_files.c)
target_link_libraries(device-files PRIVATE strict ${CMAKE_DL_LIBS})
set_target_properties(device-files PROPERTIES INTERPROCEDURAL_OPTIMIZATION OFF)
install(TARGETS device-files DESTINATION ${destination})
