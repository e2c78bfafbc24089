# The program lists the words that fit; where it lists none, fish offers paths.
function __ckptfs_candidates
    set -l words (commandline --current-process --tokenize --cut-at-cursor)
    set -l word (commandline --current-token --cut-at-cursor)
    ckptfs --complete "$words[2]" "$words[-1]" "$word"
end

complete --command ckptfs --condition '__ckptfs_candidates | string length --quiet' \
    --no-files --arguments '(__ckptfs_candidates)'
