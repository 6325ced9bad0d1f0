add_compile_options(-Wall -Wextra -Wno-missing-field-initializers)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    # GCC 12 reports these inside std::string and std::optional, wrongly.
    add_compile_options(-Wno-restrict -Wno-maybe-uninitialized)
else()
    # Clang finds deprecated calls inside GCC 12's std::stable_sort, and reports each loop that it leaves rolled.
    add_compile_options(-Wno-deprecated-declarations -Wno-pass-failed)
endif()
if(SKIFF_WERROR)
    add_compile_options(-Werror)
endif()
