import os

# Read when Ray is imported. Despite its name, it is what keeps Ray on loopback on Linux too.
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
