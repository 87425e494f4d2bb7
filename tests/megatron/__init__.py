import pkgutil

# pytest imports this folder as `tests.megatron`. With tests/ itself on sys.path it would also be found as `megatron`,
# ahead of the real namespace package, so let that one's contents show through.
if __name__ == "megatron":
    __path__ = pkgutil.extend_path(__path__, __name__)
