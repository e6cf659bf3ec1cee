"""Which settings a running node should be using, as configurations come and go."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from time import monotonic

from edge.contracts.errors import PolarpulseError
from edge.contracts.settings import NodeSettings, read_node_instrument, read_settings
from edge.updates import trial, yardsticks
from edge.updates.configuration import FILES, Configuration
from edge.updates.contact import LINK_PATIENCE_S, fall_back, go_back_in_contact, take_in_edits
from edge.updates.switch import commit_configurations, read_stored, settle, steps_to_sound, switch
from edge.updates.version_store import (
    UPDATES_FOLDER,
    Ledger,
    exclusively,
    peek_ledger,
    read_ledger,
    write_ledger,
)

DAMAGED_SUFFIX = ".damaged"


class SettingsSupervisor:
    def __init__(self, folder: Path, announce: Callable[[str, str], None]) -> None:
        self._folder, self._announce = folder, announce
        self._revision = 0
        self._trial: trial.Trial | None = None
        self._polled_at = monotonic()
        # Files that were written by hand, and the signal that they have got through.
        self._edited: Configuration | None = None
        self._edited_s = 0.0
        # The ledger before a rollback that no signal has borne out yet.
        self._before_rollback: Ledger | None = None

    def load(self) -> NodeSettings:
        """Called before every run, with the folder locked."""
        settle(self._folder)
        # Read first, so that `poll` notices an installation that comes while the files are being read.
        ledger = read_ledger(self._folder)
        self._revision, current = ledger.configuration.revision, ledger.configuration.current
        files = Configuration.of(self._folder)
        try:
            settings = read_settings(self._folder)
            read_node_instrument(self._folder)
            self._require_whole(files, ledger)
        except PolarpulseError as error:
            if self._restore(files, str(error)):
                return self.load()
            raise
        if current is None or current.id != files.id:
            self.close()
            if self._edited != files:
                self._edited, self._edited_s = files, 0.0
            return settings
        self._edited = None
        if current.proven:
            self.close()
        elif self._trial is None or self._trial.version != current:
            self._trial = trial.Trial(self._folder, "configuration", current)
            model = ledger.model.current
            if model and not model.proven and trial.died_exposed(self._folder, "model"):
                self._trial.progress.crashes = 0
                self._trial.save()
            self._trial.expose(True)
        if self._trial and (reason := self._fault(self._trial)) and self._roll_back(reason):
            return self.load()
        return settings

    def poll(self, signal_s: float) -> bool:
        """Called four times a second, also between runs, with the seconds of signal read since the last call.

        True ends the run, and `load` is called again.
        """
        ledger, polled_at, self._polled_at = peek_ledger(self._folder), self._polled_at, monotonic()
        if signal_s:
            self._before_rollback = None
        if ledger.configuration.revision != self._revision:
            return True
        if self._edited:
            self._edited_s += signal_s
            if self._edited_s >= trial.PROBATION_S:
                self._keep_as_proven(self._edited)
        if self._trial is None:
            return False
        progress = self._trial.progress
        progress.signal_s += signal_s
        progress.awake_s += self._polled_at - polled_at
        self._trial.save()
        if reason := self._fault(self._trial):
            return self._roll_back(reason)
        if ledger.awaits_link:
            # Only `edge link` can tell that the fallback fails too, so any later change is left to it.
            is_due = progress.awake_s >= LINK_PATIENCE_S and not ledger.configuration.rejected
            return is_due and self._fall_back()
        if progress.signal_s >= trial.PROBATION_S:
            self._pass()
        return False

    def failed(self, error: Exception) -> bool:
        """A run could not start, or died. True if the settings have changed, so that it is tried again."""
        ledger = read_ledger(self._folder)
        if ledger.configuration.revision != self._revision:
            return True
        cause = str(error) if isinstance(error, PolarpulseError) else repr(error)
        if self._trial and self._roll_back(f"the node failed under them: {cause}"):
            # Settings whose link is in doubt are not worth going forward to again.
            self._before_rollback = self._before_rollback or (None if ledger.awaits_link else ledger)
            return True
        if self._before_rollback:
            self._reinstate(self._before_rollback)
        elif self._edited and self._is_cut_short(self._edited, ledger, at_line_ends=True):
            return self._restore(self._edited, f"the settings were cut short, and {cause}")
        self.close()
        return False

    def close(self) -> None:
        """The node is stopping in good order."""
        if self._trial:
            self._trial.expose(False)
        self._trial = None

    def _fault(self, ongoing: trial.Trial) -> str | None:
        progress, version = ongoing.progress, ongoing.version
        if progress.crashes >= trial.MOST_CRASHES:
            return f"the node died {progress.crashes} times in a row under them"
        expected = version.per_s_before * progress.signal_s
        is_telling = progress.signal_s >= trial.PROBATION_S and expected >= yardsticks.LEAST_PULSES
        if is_telling and yardsticks.particles_after(self._folder, version.run_before) == 0:
            return f"they found no particle where those before would have found {expected:,.0f}"
        return None

    def _roll_back(self, reason: str) -> bool:
        with suppress(OSError), exclusively(self._folder) as ledger:
            history = ledger.configuration
            if history.revision != self._revision:
                return True
            if (steps := steps_to_sound(self._folder, ledger, 1)) is not None:
                rejected = history.current_id
                go_back_in_contact(self._folder, ledger, steps, reason)
                self.close()
                self._announce("settings rolled back", f"settings {rejected}: {reason}")
                return True
        return False

    def _fall_back(self) -> bool:
        with suppress(OSError), exclusively(self._folder) as ledger:
            history = ledger.configuration
            if history.revision == self._revision and fall_back(self._folder, ledger):
                self.close()
                self._announce("settings rolled back", f"settings {history.rejected}: {history.reason}")
            return history.revision != self._revision
        return False

    def _reinstate(self, before: Ledger) -> None:
        """The old settings fail too, so the fault lies elsewhere, and the new ones keep their chance."""
        self._before_rollback = None
        with suppress(OSError), exclusively(self._folder) as ledger:
            history = ledger.configuration
            if history.revision == self._revision:
                for version in reversed(before.configuration.versions):
                    if read_stored(self._folder, version):
                        history.push(version)
                history.revision += 1
                history.rejected = history.reason = None
                switch(self._folder, ledger)
                self._announce("settings reinstated", "the earlier settings fail too, so the new ones stay")

    def _pass(self) -> None:
        with suppress(OSError), exclusively(self._folder, wait=False) as ledger:
            if ledger.configuration.revision == self._revision and (current := ledger.configuration.current):
                current.proven = True
                write_ledger(self._folder, ledger)
                self.close()
                self._announce("settings proven", f"settings {current.id} have passed their probation")

    def _keep_as_proven(self, files: Configuration) -> None:
        self._edited_s = 0.0
        with suppress(OSError), exclusively(self._folder, wait=False) as ledger:
            if ledger.configuration.revision == self._revision:
                if version := take_in_edits(self._folder, ledger, files):
                    version.proven = True
                    commit_configurations(self._folder, ledger)
                self._edited = None

    def _require_whole(self, files: Configuration, ledger: Ledger) -> None:
        if self._is_cut_short(files, ledger, at_line_ends=False):
            raise PolarpulseError(f"{self._folder}: its settings were cut short")

    def _is_cut_short(self, files: Configuration, ledger: Ledger, at_line_ends: bool) -> bool:
        """What is left may well be valid. A cut at the end of a line may also be somebody's edit."""
        current = ledger.configuration.current
        if current is None or not (stored := read_stored(self._folder, current)):
            return False
        return any(
            len(file) < len(whole)
            and whole.startswith(file)
            and (at_line_ends or not file or b"\n" not in whole[len(file) - 1 : len(file) + 1])
            for file, whole in zip(files, stored, strict=True)
        )

    def _restore(self, files: Configuration, cause: str) -> bool:
        """Put the latest stored files in place of damaged ones, which are kept."""
        if not (self._folder / UPDATES_FOLDER).exists():
            return False
        with suppress(OSError), exclusively(self._folder) as ledger:
            history = ledger.configuration
            if Configuration.of(self._folder) != files:
                return True
            # Files that are as they were stored are not damaged, but an upgrade may no longer read them.
            steps = steps_to_sound(self._folder, ledger, int(history.current_id == files.id))
            if steps is None or (stored := read_stored(self._folder, history.versions[steps])) is None:
                return False
            for name, file, whole in zip(FILES, files, stored, strict=True):
                if file != whole:
                    with suppress(OSError):
                        (self._folder / f"{name}{DAMAGED_SUFFIX}").write_bytes(file)
            go_back_in_contact(self._folder, ledger, steps, cause)
            self._announce(
                "settings restored",
                f"{cause}; back on {history.current_id}, with what was there kept as *{DAMAGED_SUFFIX}",
            )
            return True
        return False
