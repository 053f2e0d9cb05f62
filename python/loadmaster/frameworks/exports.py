"""A launch as the text that its framework takes."""

from importlib import import_module

from loadmaster.frameworks.launch import Launch


def export(launch: Launch) -> str:
    """Each framework's writer is imported when first needed, which keeps `import loadmaster` quick."""
    text: str = import_module(f"loadmaster.frameworks.{launch.framework.name}.writing").write(launch)
    return text
