"""Who may do what. `guard` stands before every call, with the `keyring` of tokens; `audit` records what was
done and refused; `certificates` are for TLS; and `calls` are those that manage all this.
"""
