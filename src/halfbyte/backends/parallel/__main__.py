"""A rank that rank 0 started on its own machine: FOLDER RANK SIZE."""

import os
import signal
import sys

if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # what Ctrl-C means is for rank 0 to say

    from halfbyte.backends.parallel.meeting import meet_here
    from halfbyte.backends.parallel.rank import follow

    meeting = meet_here(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))

    def leave(reason: str = "") -> None:
        if reason:  # rank 0 may not be there to do it
            meeting.tidy()
        os._exit(1 if reason else 0)

    follow(meeting, leave)
    leave()
