"""Each kernel as its formula, in whole-array operations. GPUs and TPUs run these, and they give the derivatives."""
