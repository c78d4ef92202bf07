"""run.json: the initial settings of a run, against which later commands on its directory are validated."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ..config.schema import DEVICE_SETTINGS, OPERATIONAL_SETTINGS
from ..errors import UserError
from .files import read_json, write_json

RUN_FORMAT_VERSION = 5  # of run.json and of checkpoints


@dataclass
class RunManifest:
    """The contents of run.json. The field names are its keys."""

    asked: dict[str, Any]  # the requested settings, by dotted key
    settings: dict[str, Any]  # the resolved settings, including automatically selected values
    history: dict[str, Any] | None = None  # the state of the activation source, once the run has finished
    finished: bool = False

    @classmethod
    def read(cls, path: Path) -> "RunManifest":
        saved = read_json(path, RUN_FORMAT_VERSION)
        try:
            return cls(saved["asked"], saved["settings"], saved["history"], saved["finished"])
        except KeyError as error:
            raise UserError(f"{path} is damaged: it lacks {error}") from None

    def write(self, path: Path) -> None:
        write_json(path, {"format_version": RUN_FORMAT_VERSION, **asdict(self)})

    def continue_with(self, requested: dict[str, Any], directory: Path) -> "RunManifest":
        """Return the manifest with which the run continues, or raise UserError if `requested` conflicts with it.

        Operational settings may change and train.tokens may increase. data.source may change if it has been moved; the
        activation source verifies its content.
        """
        settings, conflicts = dict(requested), []
        for key, saved in self.settings.items():
            is_moved = key == "data.source" and not Path(saved).exists() and Path(requested[key]).exists()
            is_moved = is_moved and Path(saved).name == Path(requested[key]).name
            if key in OPERATIONAL_SETTINGS or is_moved or (key == "train.tokens" and requested[key] >= saved):
                continue
            is_unset = key in DEVICE_SETTINGS and requested[key] is None
            if key == "train.tokens" or not (is_unset or requested[key] in (saved, self.asked[key])):
                conflicts.append(f"{key} was {saved}, now {requested[key]}")
            settings[key] = saved
        if conflicts:
            raise UserError(
                f"{directory} holds a run with other settings ({'; '.join(conflicts)}); choose another --out"
            )
        is_longer = requested["train.tokens"] > self.settings["train.tokens"]
        return RunManifest(requested | self.asked, settings, self.history, self.finished and not is_longer)
