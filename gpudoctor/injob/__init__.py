"""What runs inside a user's job, in any Python from 3.8.

`gpudoctor run` loads this folder by path, under another name, so its imports are relative. It is
loaded at the start of every process, so `typing` and other slow imports are kept out.
"""
