skiff_module(base LIBRARIES fmt::fmt Threads::Threads ${CMAKE_DL_LIBS})
