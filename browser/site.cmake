# Puts the scripts and the page beside the engine, checks the library's types, and declares them in skiff.d.ts.
file(GLOB library_files CONFIGURE_DEPENDS library/*)
file(GLOB page_files CONFIGURE_DEPENDS page/*)
set(shared_page_files chat.css conversation.js markdown.js)
list(TRANSFORM shared_page_files PREPEND ${root}/src/server/page/)
list(APPEND library_files ${root}/src/backends/webgpu/script/gpu.js)

set(typescript ${toolchains}/typescript)
set(tsc ${typescript}/bin/node ${typescript}/lib/node_modules/typescript/bin/tsc --allowJs --checkJs --strict
    --target es2024 --module es2022 --skipLibCheck)
# Checked apart from the site, where TypeScript would take the declarations for the source, and read Emscripten's.
set(checked ${PROJECT_BINARY_DIR}/checked)
add_custom_command(OUTPUT ${site}/skiff.d.ts DEPENDS ${library_files} ${page_files} ${shared_page_files}
    COMMAND ${CMAKE_COMMAND} -E make_directory ${checked} ${site}
    COMMAND ${CMAKE_COMMAND} -E copy ${library_files} ${checked}
    COMMAND ${tsc} --lib es2024,webworker --declaration --emitDeclarationOnly --outDir ${checked}/types
            ${checked}/skiff.js ${checked}/worker.js
    COMMAND ${CMAKE_COMMAND} -E copy ${library_files} ${page_files} ${shared_page_files} ${checked}/types/skiff.d.ts
            ${site}
    COMMENT "Checking the library's types and copying the site")
add_custom_target(site ALL DEPENDS engine ${site}/skiff.d.ts)
