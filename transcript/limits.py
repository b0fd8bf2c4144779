"""The sizes past which the store refuses, before it writes anything."""

MIB = 1 << 20

KEY_BYTES = 512
MESSAGE_BYTES = 64 * MIB
TURN_BYTES = 256 * MIB
TURN_MESSAGES = 100_000
METADATA_BYTES = 1 * MIB
NESTING = 128
INTEGER_DIGITS = 4_000  # Python itself refuses to parse more than 4,300
TOOLS = 10_000  # that a host offers its model
QUEUED = 1_000  # turns and steering messages, in one conversation
EMITTED = 8 * MIB  # characters, by one model call
END = 1 << 62  # past any `seq`

HITS = 10_000  # of one search
PAGE_ENTRIES = 100_000
PAGE_BYTES = 16 * MIB  # a page ends here, but always holds one entry

# Queued in one store, past which it answers Busy.
WAITING_BYTES = 512 * MIB
WAITING_OPERATIONS = 100_000  # reads, and as many writes
