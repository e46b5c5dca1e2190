import os
import signal
from contextlib import closing
from functools import partial
from itertools import count

import numpy as np
import pytest

from service.errors import InputError
from service.parallel import ForkedFunction, submit_to_lanes


@pytest.mark.parametrize("use_fork", [False, True])
def test_lanes_keep_their_state_and_the_order_of_the_items(use_fork):
    def create_function():
        call_counter = count()
        return lambda image: (next(call_counter), int(image.min()), int(image.max()))

    # Small arrays are pickled, and large ones go through shared memory.
    loaders = [partial(np.full, 10 ** (index % 7), index, np.uint8) for index in range(20)]
    expected = [(index // 3, index, index) for index in range(20)]
    futures = submit_to_lanes([create_function() for _ in range(3)], loaders, use_fork)
    assert [future.result() for future in futures] == expected


def test_forked_function_passes_on_an_error_and_reports_its_own_death():
    def fail(is_fatal):
        if is_fatal:
            os.kill(os.getpid(), signal.SIGKILL)
        raise InputError("the frame is damaged")

    with closing(ForkedFunction(fail)) as function:
        with pytest.raises(InputError, match="the frame is damaged"):
            function(is_fatal=False)
        with pytest.raises(ChildProcessError, match="ended unexpectedly"):
            function(is_fatal=True)
