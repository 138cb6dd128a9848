"""What the server accepts. docs/serving.md states the same numbers."""

MIB = 1 << 20

# One request; past these the reply is 413.
BODY_BYTES = 8 * MIB
ROWS = 10_000
# Padding and a repeated context can make a small body into huge tensors.
CELLS = 2_000_000
REPEATED_CONTEXT_BYTES = 32 * MIB

# All requests that wait for the model; past these the reply is 429.
QUEUED_REQUESTS = 1_024
QUEUED_CELLS = 2 * CELLS

# The bodies of all requests under way; past this the reply is 503.
HELD_BYTES = 256 * MIB

# How long a body may take to arrive, and how long a stop waits for requests under way.
UPLOAD_SECONDS = 30
DRAIN_SECONDS = 30
