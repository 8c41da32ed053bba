"""Comparing the files that we write."""

from orthokeep.io import tensorfile


def contents(path):
    """Every section but the history, in a form that compares exactly."""
    names = tensorfile.section_names(path) - {"history"}
    return {
        name: (
            one.header,
            {k: (t.dtype, t.shape, t.tobytes()) for k, t in one.tensors.items()},
        )
        for name, one in tensorfile.read_all(path, dict.fromkeys(names, 9)).items()
    }
