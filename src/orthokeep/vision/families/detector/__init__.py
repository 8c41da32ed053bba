"""Our own detectors. Both find objects of any class first, and then name each from inside its box.

`tuned/` is the one that `train` makes by default. `basic/` is the paper's kind of network, in which
every layer learns, and also the network of every file in version 1.
"""
