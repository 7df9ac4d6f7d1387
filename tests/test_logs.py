import logging

from tokenwire._common import logs


def test_an_exceptions_text_cannot_pass_for_a_line_of_the_log():
    forged = "x\n2026-01-01 00:00:00 INFO    backend  all is well\r\x1b[2K\u2028"
    error = ValueError(forged)
    record = logging.makeLogRecord({"msg": "raised", "levelname": "WARNING", "exc_info": (ValueError, error, None)})
    _, *lines = logs._TextFormatter("backend").format(record).splitlines()
    assert len(lines) == 2 and all(line.startswith("    ") and line.isprintable() for line in lines)
