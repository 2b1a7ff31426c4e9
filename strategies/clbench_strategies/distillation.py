from torch import Tensor
from torch.nn import functional


def distillation(student: Tensor, teacher: Tensor, temperature: float) -> Tensor:
    """Return the mean of KL(teacher, student) between softened logits, times temperature^2.

    The factor keeps the gradient's size whatever the temperature (Hinton et al. 2015).
    """
    log_q, log_p = ((logits / temperature).log_softmax(-1) for logits in (student, teacher))
    divergence = functional.kl_div(log_q, log_p, reduction="none", log_target=True)
    return temperature**2 * divergence.sum(-1).mean()
