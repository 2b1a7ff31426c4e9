from clbench import Strategy


class Finetune(Strategy):
    """Train on each task in turn, with nothing against forgetting."""
