"""`loss=custom`: a user's own loss, which is named whenever it goes wrong."""

from torch import Tensor, nn

from cnn_lab.settings.training import CustomLoss
from cnn_lab.system.errors import UserError
from cnn_lab.system.own_code import described, own_callable


class OwnLoss:
    def __init__(self, settings: CustomLoss) -> None:
        self.settings = settings
        self.function = own_callable("loss.path", settings.path, settings.args)
        parameters = self.function.parameters() if isinstance(self.function, nn.Module) else ()
        if any(parameter.requires_grad for parameter in parameters):
            raise self.refuse("has parameters, which would not learn. Put them in a module block")

    def refuse(self, problem: str) -> UserError:
        return UserError(f"loss.path={self.settings.path} {problem}.")

    def __call__(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Each image's loss, or their mean."""
        if isinstance(self.function, nn.Module):
            self.function.to(logits.device)
        try:
            values = self.function(logits, targets)
        except Exception as error:
            soft = targets.dim() == 2 and self.settings.picks_one_class
            raise self.refuse(
                f"fails on the logits, {described(logits)}, and the targets, "
                f"{described(targets)}: {type(error).__name__}: {error}"
                + ". The targets are soft because of loss.label_smoothing, mixup or cutmix"
                * soft
            ) from error
        shapes = [(), (1,), logits.shape[:1], (len(logits), 1), logits.shape]
        if not (isinstance(values, Tensor) and values.is_floating_point()) or (
            values.shape not in shapes
        ):
            raise self.refuse(
                f"gives {described(values)} for {len(logits)} images. "
                "It must give a float tensor: one loss for each image, or their mean"
            )
        if self.settings.class_weights and values.shape[:1] != logits.shape[:1]:
            raise self.refuse("gives a mean, and loss.class_weights needs each image's loss")
        if logits.requires_grad and not values.requires_grad:
            raise self.refuse("gives no gradient. Compute it from the logits, in torch")
        if not values.isfinite().all() and logits.isfinite().all():
            raise self.refuse("gives NaN or infinity for finite logits. Look for a log of zero")
        return values.mean(1) if values.dim() == 2 else values
