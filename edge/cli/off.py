"""`edge off`."""

from contextlib import suppress

from edge.cli.options import NodeArgument
from edge.console import JsonFlag, report
from edge.contracts.errors import PolarpulseError


def off(node: NodeArgument, as_json: JsonFlag = False) -> None:
    """Switch the laser and pumps off after a kill. A node that is running is left alone.

    It needs only the lines' numbers, so it works in a damaged folder. The service runs it as ExecStopPost.

    Example: edge off buoy
    """
    from edge.runtime.folder import is_running
    from edge.wet_end.switch_off import switch_off

    # If the lock cannot be read, the kernel still refuses the lines that a running node holds.
    with suppress(OSError):
        if is_running(node):
            report({"running": True, "off": {}}, f"A node is running in {node}; it is left alone.", as_json)
            return
    done = switch_off(node)
    # Loaded last: nothing in the records may stand between a kill and the laser.
    from edge.runtime.restart_reason import note_exit

    note_exit(node)
    if done.problems:
        raise PolarpulseError(". ".join(dict.fromkeys(done.problems)))
    text = f"Switched off {', '.join(done.lines)}." if done.lines else "No wet end is wired."
    report({"running": False, "off": done.lines}, text, as_json)
