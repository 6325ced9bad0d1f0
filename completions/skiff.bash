# Commands and flags come from the program's own help. Anything else is completed as a file.
_skiff() {
    local typed=${COMP_WORDS[COMP_CWORD]} words=
    if ((COMP_CWORD == 1)); then
        words=$("$1" --help 2>/dev/null | sed -nE 's/^  ([a-z]+) .*/\1/p')
    elif [[ $typed == -* ]]; then
        words=$("$1" help "${COMP_WORDS[1]}" 2>/dev/null | grep -oE '^  -[[:alnum:]-]+(, -[[:alnum:]-]+)*' | tr -d ,)
    fi
    mapfile -t COMPREPLY < <(compgen -W "$words" -- "$typed")
}
complete -o default -F _skiff skiff
