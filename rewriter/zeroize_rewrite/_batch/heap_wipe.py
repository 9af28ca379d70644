"""What an app's folder and a container image both need to know of the module that wipes freed memory."""

WIPE = "zeroize-wipe.so"
