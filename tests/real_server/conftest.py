"""Prints the figures that tests record."""


def pytest_terminal_summary(terminalreporter):
    reports = terminalreporter.getreports("passed")
    if figures := [figure for report in reports for figure in report.user_properties]:
        terminalreporter.section("prompt tokens that the server says were cached")
        for name, value in figures:
            terminalreporter.line(f"{name:<36}{value}")
