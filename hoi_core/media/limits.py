"""The largest inputs that we accept: well above real ones, and low enough that a bad file cannot exhaust a machine."""

MAX_FRAME_SIDE = 16_384
MAX_FRAME_PIXELS = 80_000_000  # 8K has 35 million
MAX_HOURS = 48
MAX_FRAMES = 12_000_000  # 48 hours at 60 frames a second
MAX_IMAGE_PIXELS = 400_000_000
