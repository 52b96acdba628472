//! This is the account that a release's `user` names.

use std::ffi::CString;
use std::io;
use std::os::unix::fs::lchown;
use std::path::{Path, PathBuf};

use nix::unistd::{Gid, Group, Uid, User, getgrouplist, setgid, setgroups, setuid};
use serde::{Deserialize, Serialize};

#[derive(Clone, Serialize, Deserialize)]
pub struct Account {
    pub uid: u32,
    gid: u32,
    groups: Vec<u32>,
    name: String,
    home: PathBuf,
}

impl Account {
    /// Looks up `USER` or `USER:GROUP`, and may block. There is nothing to change to if that is who Rouse is.
    pub fn find(text: &str) -> Result<Option<Self>, String> {
        let (name, group) =
            text.split_once(':').map_or((text, None), |(name, group)| (name, Some(group)));
        let number = name.parse().ok();
        let user =
            number.map_or_else(|| User::from_name(name), |uid| User::from_uid(Uid::from_raw(uid)));
        // As in a container, a number need not be in the database.
        let mut account = match (user.ok().flatten(), number) {
            (Some(user), _) => Self::of(user),
            (None, Some(uid)) => {
                Self { uid, gid: uid, groups: vec![uid], name: name.into(), home: "/".into() }
            }
            (None, None) => {
                return Err(format!("there is no user {name}; create it, or correct `user`"));
            }
        };
        if let Some(group) = group {
            let by_name = || Some(Group::from_name(group).ok()??.gid.as_raw());
            let gid = group.parse().ok().or_else(by_name);
            account.gid =
                gid.ok_or(format!("there is no group {group}; create it, or correct `user`"))?;
            account.groups = vec![account.gid];
        }
        if account.uid == Uid::effective().as_raw()
            && (group.is_none() || account.gid == Gid::effective().as_raw())
        {
            Ok(None)
        } else if Uid::effective().is_root() {
            Ok(Some(account))
        } else {
            Err(format!(
                "only root can run a program as {text}; run Rouse as root, or remove `user`"
            ))
        }
    }

    /// Returns the variables that a login would set.
    pub fn variables(&self) -> [(String, std::ffi::OsString); 3] {
        let name = || self.name.clone().into();
        [
            ("HOME".into(), self.home.clone().into()),
            ("USER".into(), name()),
            ("LOGNAME".into(), name()),
        ]
    }

    /// Makes this process the account's, for good.
    pub fn assume(&self) -> io::Result<()> {
        setgroups(&self.groups.iter().copied().map(Gid::from_raw).collect::<Vec<_>>())?;
        setgid(Gid::from_raw(self.gid))?;
        Ok(setuid(Uid::from_raw(self.uid))?)
    }

    /// Gives the account a private directory and all that is in it. The directory itself comes last, so that
    /// the account cannot change anything in it meanwhile.
    pub fn give(&self, path: &Path) -> io::Result<()> {
        if path.symlink_metadata()?.is_dir() {
            for entry in path.read_dir()? {
                self.give(&entry?.path())?;
            }
        }
        lchown(path, Some(self.uid), Some(self.gid))
    }

    fn of(user: User) -> Self {
        let groups = CString::new(user.name.as_str())
            .ok()
            .and_then(|name| getgrouplist(&name, user.gid).ok());
        let groups = groups.unwrap_or(vec![user.gid]).into_iter().map(Gid::as_raw).collect();
        Self {
            uid: user.uid.as_raw(),
            gid: user.gid.as_raw(),
            groups,
            name: user.name,
            home: user.dir,
        }
    }
}
