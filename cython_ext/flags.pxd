cpdef enum:
    SATURATED = 1
    COINCIDENT = 2
    TOO_LONG = 4
    GAP = 8
    BRIDGED = 16
    WIDE = 32
    GLITCH = 64
    REPEATED = 128
