"""Our own detectors. Both find objects of any class first, and then classify each from its box.

`detector` is the one that `train` makes by default. `basic` is the paper's kind of network, in
which every layer learns, and also the network of every file in version 1.
"""
