"""Hardware-clocked DAQs, each through its own library. `edge.acquire.daq` makes a source of one."""
