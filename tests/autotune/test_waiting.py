import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from autotune.waiting import as_finished


def test_a_signal_that_another_thread_receives_ends_the_wait():
    release = threading.Event()

    def interrupted():
        time.sleep(0.2)  # until the main thread waits
        signal.pthread_kill(threading.get_ident(), signal.SIGUSR1)
        return release.wait(20)

    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with ThreadPoolExecutor(1) as threads:
            with pytest.raises(KeyboardInterrupt):
                list(as_finished([work := threads.submit(interrupted)]))
            release.set()
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert work.result()
