# Commands and flags come from the program's own help. Anything else is completed as a file.
function __skiff_words
    set -l words (commandline -opc)
    if test (count $words) = 1
        $words[1] --help 2>/dev/null | string replace -rf '^  ([a-z]+) +(.*)' '$1'\t'$2'
    else if string match -q -- '-*' (commandline -ct)
        $words[1] help $words[2] 2>/dev/null | string match -r '^  -[\w-]+(?:, -[\w-]+)*' | string trim | string split ', '
    end
end
complete -c skiff -n __fish_is_first_arg -f
complete -c skiff -a '(__skiff_words)'
