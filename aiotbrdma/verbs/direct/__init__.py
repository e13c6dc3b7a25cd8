"""Direct access, for what plain verbs cannot say."""

from aiotbrdma.verbs.direct._mailbox import Mailbox, MailboxState, get_include
from aiotbrdma.verbs.direct._mapped import MappedRegion
from aiotbrdma.verbs.direct._rings import Rings
from aiotbrdma.verbs.direct._write_qp import WriteQP

__all__ = ["Mailbox", "MailboxState", "MappedRegion", "Rings", "WriteQP", "get_include"]
