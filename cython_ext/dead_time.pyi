class DeadTime:
    blind_frames: int
    flat_frames: int
    railed_frames: int
    stuck_frames: int
    live_frames: int
    pulses_while_blind: int
    dead_run: int
