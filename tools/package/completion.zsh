#compdef ckptfs
# The program lists the words that fit; where it lists none, zsh offers paths.
local command=${words[2]} previous=${words[CURRENT - 1]}
local -a candidates
((CURRENT > 2)) || command=
compset -P '--*=' && previous=${IPREFIX%=}
candidates=(${(f)"$(ckptfs --complete "$command" "$previous" "$PREFIX")"})
candidates=(${candidates/$'\t'/:})
_describe ckptfs candidates || _files
