"""Kills the service and its worker at random, and checks that no reported data is lost."""

import os
import resource
import signal
import subprocess
import time
from collections import Counter
from contextlib import ExitStack, contextmanager

import numpy as np

from service.storage.engines import create_store_engine
from service.storage.laps import RECENT_LAPS
from tests.support.images import PINPITCH
from tests.support.serving import serve_line, wait_until


@contextmanager
def lock_database(data):
    """Holds the write lock of the database in the data directory `data`, as another program would."""
    engine = create_store_engine(data)
    with engine.connect() as connection:
        if engine.name == "sqlite":
            connection.exec_driver_sql("DELETE FROM audit WHERE 0")
        else:
            connection.exec_driver_sql("LOCK TABLE audit, lines IN EXCLUSIVE MODE")
        yield
    engine.dispose()


def fill_disk(pid, full=True):
    """Sets the process's file size limit to 0, so that its writes fail as on a full disk."""
    resource.prlimit(pid, resource.RLIMIT_FSIZE, (0 if full else -1, -1))


def _get_alarm_key(alarm):
    return alarm["id"], alarm["kind"], alarm["raised_at"][:23]


class PersistenceChecker:
    """Records the alarms and laps that the service reports, and checks that they persist."""

    def __init__(self):
        self.alarms = set()
        self.acknowledged = set()
        self.laps = set()
        self.during_outages = set()  # alarms raised while the database rejected writes
        self._latched = set()

    def record_active_alarms(self, service, **bits):
        """Waits for the PLC signals `bits`, and records the active alarms."""
        service.wait_for_signals(**bits)
        active = service.get("alarms", standing=True)["items"]
        self.during_outages |= set(map(_get_alarm_key, active)) - self.alarms
        self.alarms |= set(map(_get_alarm_key, active))
        self._latched = {_get_alarm_key(alarm) for alarm in active if alarm["severity"] == "alarm"}

    def check_latched(self, service):
        """Asserts that a wear alarm is set from the first response on, in any database state."""
        if self._latched:
            assert {"alarm": 1, "ok": 0}.items() <= service.get("plc").items()
            active = service.get("alarms", standing=True)["items"]
            assert self._latched <= set(map(_get_alarm_key, active))
        self._latched = set()

    def wait_for_storage(self, service):
        def get_audited_ids():
            return {entry["alarm"] for entry in service.get("audit", limit=5000)["items"]}

        wait_until(lambda: {key for key, *_ in self.during_outages} <= get_audited_ids())

    def check_persistence(self, service):
        listed = service.get("alarms", limit=5000)["items"]
        alarms = set(map(_get_alarm_key, listed))
        acknowledged = {alarm["id"] for alarm in listed if alarm["acknowledged"]}
        laps = {(lap["id"], lap["time"]) for lap in service.get("laps", limit=5000)["items"]}
        last_thinned_id = max(laps | self.laps, default=(0,))[0] - RECENT_LAPS
        assert self.alarms <= alarms
        assert self.acknowledged <= acknowledged
        assert {lap for lap in self.laps if lap[0] > last_thinned_id} <= laps
        self.alarms = alarms
        self.acknowledged = acknowledged
        self.laps |= laps

    def acknowledge_for(self, service, duration_s):
        end_s = time.monotonic() + duration_s
        while time.monotonic() < end_s:
            self.acknowledge_one(service)
            time.sleep(0.02)

    def acknowledge_one(self, service):
        self.check_persistence(service)
        if unacknowledged := {key for key, *_ in self.alarms} - self.acknowledged:
            service.post(f"alarms/{min(unacknowledged)}/ack").raise_for_status()
            self.acknowledged.add(min(unacknowledged))


class _KillRunner:
    def __init__(self, file, data, kill_count, seed):
        self.kill_counts = Counter()  # by killed process and database outage
        self.checker = PersistenceChecker()
        self._file = file
        self._data = data
        self._kill_count = kill_count
        self._rng = np.random.default_rng(seed)
        self._startup_s = 0.0
        self._outages = Counter()

    def run_kills(self):
        self._kill_with_healthy_database(still_locked=False)
        while self._remaining_count:
            outage = None
            outage_kill_count = sum(count for (_, kind), count in self.kill_counts.items() if kind)
            if 3 * outage_kill_count <= self.kill_counts.total():
                outage = self._choose_outage()
                self._kill_during_outage(outage)
            elif self._rng.random() < 0.6:
                self._kill_during_startup()
            self._kill_with_healthy_database(outage == "locked" and self._rng.random() < 0.7)

    @property
    def _remaining_count(self):
        return self._kill_count - self.kill_counts.total()

    def _choose_outage(self):
        kinds = ["locked"] if os.environ.get("PINPITCH_DATABASE") else ["locked", "full"]
        self._outages[kind := min(kinds, key=self._outages.__getitem__)] += 1
        return kind

    def _kill_worker(self, service, outage=None):
        os.kill(service.get_state()["worker"]["pid"], signal.SIGKILL)
        self.kill_counts["worker", outage] += 1

    def _kill_with_healthy_database(self, still_locked):
        """Checks the data after the previous kills, then kills again unless none remain."""
        start_s = time.monotonic()
        checker = self.checker
        with ExitStack() as lock:
            if still_locked:
                lock.enter_context(lock_database(self._data))
            with serve_line(self._file, self._data) as service:
                self._startup_s = time.monotonic() - start_s
                checker.check_latched(service)
                lock.close()
                checker.wait_for_storage(service)
                wait_until(lambda: checker.acknowledge_one(service) or service.get("plc")["ok"])
                # `ok` is set before the first lap is complete.
                wait_until(lambda: checker.check_persistence(service) or checker.laps)
                if not self._remaining_count:
                    return
                checker.acknowledge_for(service, self._rng.uniform(0, 1.5))
                if self._remaining_count > 1 and self._rng.random() < 0.4:
                    self._kill_worker(service)
                    service.wait_for_fault()
                    checker.acknowledge_for(service, self._rng.uniform(0, 2.5))
                service.process.kill()
                self.kill_counts["service", None] += 1
        if not self._remaining_count:
            self._kill_with_healthy_database(still_locked=False)

    def _kill_during_outage(self, outage):
        """Kills during `outage`, with a wear alarm that only its stored record can restore.

        The alarm is raised by a lower limit, which is reverted afterwards.
        """
        original_text = self._file.read_text()
        self._file.write_text(original_text.replace("[limits]", "[limits]\nalarm_pct = 1.5"))
        with ExitStack() as cleanup:
            cleanup.callback(self._file.write_text, original_text)
            if outage == "locked":
                cleanup.enter_context(lock_database(self._data))
            with serve_line(self._file, self._data) as service:
                if outage == "full":
                    fill_disk(service.process.pid)
                self.checker.record_active_alarms(service, alarm=1)
                if self._remaining_count > 1 and self._rng.random() < 0.5:
                    self._kill_worker(service, outage)
                    self.checker.record_active_alarms(service, fault=1)
                time.sleep(self._rng.choice([0, self._rng.uniform(0, 4)]))
                service.process.kill()
                self.kill_counts["service", outage] += 1

    def _kill_during_startup(self):
        command = [PINPITCH, "serve", "--config", self._file, "--data", self._data, "--port", "0"]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
            time.sleep(self._startup_s * self._rng.uniform(0.7, 1.2))  # after the imports
            process.kill()
        self.kill_counts["starting service", None] += 1


def kill_at_random(file, data, kill_count, seed=0):
    """Kills the service or its worker, and checks that all reported data persists.

    A third of the kills come while the database is locked or its disk is full. Returns the
    kill counts by process and outage, and the `PersistenceChecker`.
    """
    runner = _KillRunner(file, data, kill_count, seed)
    runner.run_kills()
    return runner.kill_counts, runner.checker
