"""What the plug-ins for trainers share: a manager that counts the host's steps, its names for them, and its loaders."""
