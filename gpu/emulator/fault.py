"""The one way in which the emulator stops."""

from ..driver import DeviceError


class EmulatorFault(DeviceError):
    """The work did something that is undefined on a GPU, or that the emulator does not know."""
