# shellcheck shell=bash
# The program lists the words that fit; where it lists none, bash offers paths.
_ckptfs() {
    local command=${COMP_WORDS[1]} word=$2 previous=$3 candidate
    ((COMP_CWORD > 1)) || command=
    # bash makes a word of the = in --dtype=bf16.
    [[ $previous != = ]] || previous=${COMP_WORDS[COMP_CWORD - 2]}
    COMPREPLY=()
    while IFS=$'\t' read -r candidate _; do
        [[ $candidate != "$word"* ]] || COMPREPLY+=("$candidate")
    done < <(ckptfs --complete "$command" "$previous" "$word")
}

complete -o default -F _ckptfs ckptfs
