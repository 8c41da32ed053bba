"""Whether a library can build a user's network again from its name, as our file needs."""

from torch import nn


def same_network(stock: nn.Module, own: nn.Module) -> bool:
    """Whether the two have the same layers, set up alike, with weights of the same shapes."""

    def structure(model: nn.Module) -> tuple[str, dict[str, tuple[int, ...]]]:
        return repr(model), {key: tuple(one.shape) for key, one in model.state_dict().items()}

    return structure(stock) == structure(own)
