"""What each report contains, apart from how it is printed."""
