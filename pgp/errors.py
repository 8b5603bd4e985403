"""The errors and warnings that pgp raises. Each message names a cause and a remedy."""

import os
import warnings

_PACKAGE = os.path.dirname(__file__) + os.sep


class InputError(ValueError):
    """An argument or a data column cannot be used as given."""


class NotMercerError(ValueError):
    """A kernel is not positive semi-definite on the inputs."""


class InconsistentDataError(ValueError):
    """Noise-free data that no function of the model passes through."""


class DomainError(ValueError):
    """An input lies outside the region on which a basis or kernel is defined."""


class TooLargeError(InputError):
    """A computation would not fit in the memory limit, or a basis in a reasonable size."""


class ApproximationWarning(UserWarning):
    """An approximation, such as a basis or a held-out score, may be too rough."""


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the first line outside pgp."""
    warnings.warn(message, category, skip_file_prefixes=(_PACKAGE,))
