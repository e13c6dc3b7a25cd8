cmake_minimum_required(VERSION 3.26)
project(aiotbrdma LANGUAGES C)

option(AIOTBRDMA_WERROR "Treat warnings as errors" OFF)

set(CMAKE_C_STANDARD 11)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
include(CheckIPOSupported)
check_ipo_supported(RESULT CMAKE_INTERPROCEDURAL_OPTIMIZATION)

find_package(Threads REQUIRED)
find_package(Python REQUIRED COMPONENTS Interpreter)

# Threads share the queues' Python objects, and rely on the GIL for that.
execute_process(COMMAND ${Python_EXECUTABLE} -c "import sys; sys.exit('t' in sys.abiflags)"
                RESULT_VARIABLE is_free_threaded)
if(is_free_threaded)
    message(FATAL_ERROR "aiotbrdma does not run on a free-threaded Python; install it into an "
                        "ordinary CPython 3.11 or newer. Its engine works without the GIL there too.")
endif()
find_package(Python REQUIRED COMPONENTS Interpreter Development.SABIModule)

# How our own sources are compiled.
add_library(strict INTERFACE)
target_include_directories(strict INTERFACE _native)
target_compile_definitions(strict INTERFACE _GNU_SOURCE)
target_compile_options(strict INTERFACE -Wall -Wextra -Wconversion -Wshadow
                       $<$<BOOL:${AIOTBRDMA_WERROR}>:-Werror>)

file(GLOB engine_sources CONFIGURE_DEPENDS
     _native/collectives/*.c _native/core/*.c _native/device/*.c _native/engine/*.c _native/os/*.c
     _native/rails/*.c _native/sockets/*.c _native/tags/*.c _native/util/*.c)
add_library(engine OBJECT ${engine_sources})
target_include_directories(engine PUBLIC _native/include)
target_link_libraries(engine PUBLIC Threads::Threads ${CMAKE_DL_LIBS} PRIVATE strict)

# cffi takes the public headers, less their preprocessor lines, as the declarations.
set(include ${CMAKE_SOURCE_DIR}/_native/include)
set(headers ${include}/aiotbrdma.h ${include}/aiotbrdma_groups.h ${include}/aiotbrdma_sockets.h
    ${include}/aiotbrdma_tags.h ${include}/aiotbrdma_verbs.h)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${headers})
file(WRITE ${CMAKE_BINARY_DIR}/declarations.h "")
foreach(header ${headers})
    file(READ ${header} declarations)
    string(REGEX REPLACE "\n#[^\n]*" "" declarations "${declarations}")
    file(APPEND ${CMAKE_BINARY_DIR}/declarations.h "${declarations}")
endforeach()
file(WRITE ${CMAKE_BINARY_DIR}/prelude.c
     "#include \"aiotbrdma_groups.h\"\n#include \"aiotbrdma_sockets.h\"\n"
     "#include \"aiotbrdma_tags.h\"\n#include \"aiotbrdma_verbs.h\"\n")
add_custom_command(
    OUTPUT _ffi.c
    COMMAND Python::Interpreter -m cffi.gen_src read-sources aiotbrdma._ffi
            declarations.h prelude.c _ffi.c
    DEPENDS ${headers})

python_add_library(_ffi MODULE USE_SABI 3.11 WITH_SOABI ${CMAKE_BINARY_DIR}/_ffi.c)
target_link_libraries(_ffi PRIVATE engine)
install(TARGETS _ffi DESTINATION aiotbrdma)
install(FILES ${include}/aiotbrdma_mailbox.h ${include}/aiotbrdma_gpu.h
        ${include}/aiotbrdma_all_reduce.comp DESTINATION aiotbrdma/include)
install(FILES aiotbrdma/torch/_plugin.py DESTINATION . RENAME _aiotbrdma_torch.py)

add_subdirectory(_native/host)
