"""The optional process that samples a node's GPUs between the hooks."""


def main() -> None:
    raise NotImplementedError
