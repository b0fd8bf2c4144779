"""The engines that ship with the package."""
