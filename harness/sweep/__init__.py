"""`train --vary` and `--seeds`: a grid of runs, with one plan and one supervisor above their own."""
