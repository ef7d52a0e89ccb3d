"""The part of a job's config that concerns activations. libgradd checks all of it."""

import functools
from dataclasses import dataclass

from .. import _native

_LEVELS = ("off", "host", "disk")


@dataclass(frozen=True)
class Settings:
    checkpoint_ratio: float = 0.0
    compression_ratio: float = 1.0
    level: str = "off"

    @staticmethod
    @functools.lru_cache(maxsize=16)
    def parse(config: bytes) -> "Settings":
        found = _native.ActivationSettings()
        _native.call(_native.library().gradd_activations_settings, config, found)
        return Settings(found.checkpoint_ratio, found.compression_ratio, _LEVELS[found.parking])

    @property
    def compresses(self) -> bool:
        return self.compression_ratio < 1

    @property
    def parks(self) -> bool:
        return self.level != "off"

    def __bool__(self) -> bool:
        return self != Settings()
