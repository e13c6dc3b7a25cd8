# The libibverbs.so.1 of `aiotbrdma run`, if the system's headers and library are there to match.
include(CheckCSourceCompiles)
find_file(verbs_header infiniband/verbs.h)
find_library(system_verbs ibverbs)
check_c_source_compiles("#include <infiniband/verbs.h>
    int main(void) { return IBV_FORK_UNNEEDED + sizeof &ibv_query_qp_data_in_order; }" verbs_is_recent)
if(NOT verbs_header OR NOT system_verbs OR NOT verbs_is_recent)
    return()
endif()

file(GLOB sources CONFIGURE_DEPENDS *.c ../host/*.c)
add_custom_command(
    OUTPUT unsupported.c versions.map
    COMMAND Python::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/exports.py ${CMAKE_NM} ${system_verbs}
            ${verbs_header} . ${sources}
    DEPENDS exports.py ${sources})

add_library(ibverbs SHARED ${sources} unsupported.c)
target_link_libraries(ibverbs PRIVATE engine strict)
# Its threads outlive a dlclose.
target_link_options(ibverbs PRIVATE -Wl,-z,nodelete,-z,defs,-Bsymbolic
                    -Wl,--version-script=${CMAKE_CURRENT_BINARY_DIR}/versions.map)
set_target_properties(ibverbs PROPERTIES SUFFIX .so.1)

# For programs that dlopen the name without a number. A wheel cannot hold a link.
file(CONFIGURE OUTPUT alias.c CONTENT "typedef int nothing;\n")
add_library(alias SHARED ${CMAKE_CURRENT_BINARY_DIR}/alias.c)
target_link_libraries(alias PRIVATE -Wl,--no-as-needed ibverbs)
set_target_properties(alias PROPERTIES OUTPUT_NAME ibverbs INSTALL_RPATH $ORIGIN)
install(TARGETS ibverbs alias DESTINATION aiotbrdma/libibverbs)
