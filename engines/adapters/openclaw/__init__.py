"""Our engines inside an OpenClaw gateway: a JavaScript plugin, and the Python child it talks to."""
