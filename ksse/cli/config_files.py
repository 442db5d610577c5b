"""Read config files so that a file's `# @package` line is never silently ignored.

Hydra sees that line only at the very top, with no comment, `---` or byte-order mark before it.
"""

import io
import re
from pathlib import Path

from hydra._internal.core_plugins import file_config_source
from hydra._internal.sources_registry import SourcesRegistry
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf

from ksse.errors import InputError

_PACKAGE = re.compile(r"^(?:---)?[ \t]*#+[ \t]*@package\b:?[ \t]*([^\s#]*)", re.MULTILINE)


# Hydra lets only a class of this name read files.
class FileConfigSource(file_config_source.FileConfigSource):
    def load_config(self, config_path: str) -> ConfigResult:
        path = Path(self.path, self._normalize_file_name(config_path))
        try:
            text = path.read_text(encoding="utf-8-sig")
        except UnicodeDecodeError:
            raise InputError(f"{path} is not UTF-8 text: save it as UTF-8") from None
        packages = set(_PACKAGE.findall(text))
        if len(packages) > 1 or "" in packages:
            raise InputError(f"{path} needs one package, as in `# @package _global_`")
        # An experiment sets keys anywhere in the config, so no other default makes sense.
        default = "_global_" if config_path.startswith("experiment/") else None
        stream = io.StringIO(text)
        stream.name = str(path)  # for YAML's messages
        config = OmegaConf.load(stream)
        if default and not OmegaConf.is_dict(config):
            raise InputError(f"{path} must hold `key: value` lines, not a list")
        return ConfigResult(
            config=config,
            path=f"{self.scheme()}://{self.path}",
            provider=self.provider,
            header={"package": next(iter(packages), default)},
        )


def register_file_source() -> None:
    Plugins.instance()  # registers Hydra's own, which this then replaces
    SourcesRegistry.instance().types["file"] = FileConfigSource
