//! Finds the kernel's mappings around some memory, in `/proc/self/maps`.

use std::{
    fs::File,
    io::{self, BufRead, BufReader},
    ops::Range,
};

/// Where a mapping's pages come from.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Source {
    /// Only this process can take them away.
    Private,
    /// Anonymous, but shared with forks.
    SharedAnonymous,
    /// Whoever has the file can truncate it, or punch a hole in it.
    File,
}

pub struct Mapping {
    pub pages: Range<usize>,
    pub source: Source,
}

/// The mappings that hold `range`, in order. It fails unless all of that is mapped.
pub fn around(range: &Range<usize>) -> io::Result<Vec<Mapping>> {
    let mut mappings = Vec::new();
    let mut next = range.start;

    // The kernel writes the lines as they are read, so those after the range cost nothing.
    for line in BufReader::new(File::open("/proc/self/maps")?).split(b'\n') {
        let mapping = parse(&String::from_utf8_lossy(&line?)).ok_or(io::ErrorKind::InvalidData)?;
        if mapping.pages.end <= next {
            continue;
        }
        if mapping.pages.start > next {
            break;
        }

        next = mapping.pages.end;
        mappings.push(mapping);
        if next >= range.end {
            return Ok(mappings);
        }
    }
    Err(io::Error::other("it is not all mapped"))
}

/// A line has the addresses, permissions, offset, device, inode and name.
fn parse(line: &str) -> Option<Mapping> {
    let mut fields = line.splitn(6, ' ');
    let (start, end) = fields.next()?.split_once('-')?;
    let is_private = fields.next()?.ends_with('p');
    let device = fields.nth(1)?;
    let inode = fields.next()?;
    let name = fields.next().unwrap_or_default().trim_start();

    let source = match (is_private, device, inode, name) {
        (true, "00:00", "0", _) => Source::Private,
        (false, _, _, "/dev/zero (deleted)") => Source::SharedAnonymous,
        _ => Source::File,
    };
    let address = |text| usize::from_str_radix(text, 16).ok();
    Some(Mapping {
        pages: address(start)?..address(end)?,
        source,
    })
}
