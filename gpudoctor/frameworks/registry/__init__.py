"""The shape of a framework's file, and all the files taken together."""
