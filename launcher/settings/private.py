"""The settings of a private server: one that `batch` or the Python API starts for its own use."""

from launcher.settings.setting import Group
from launcher.settings.table import TABLE

GROUPS = (Group.MODEL, Group.SHAPE, Group.SHARD, Group.HTTP, Group.LOGS)
# It has no port, and no strangers to limit. In a server's container these variables are that server's.
_NOT_TAKEN = {
    *("router", "hostname", "port", "api_key", "cors_allow_origin", "shard_uds_path"),
    *("max_concurrent_requests", "max_client_batch_size", "payload_limit", "adapter_record"),
}
NAMES = tuple(
    row.name for row in TABLE if row.group in (*GROUPS, Group.REFUSED) and row.name not in _NOT_TAKEN
)
