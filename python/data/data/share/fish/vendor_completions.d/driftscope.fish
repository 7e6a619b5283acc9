driftscope completions fish | source
