//! Buckets, tilts and the spellings of times.

use rekap::time::{DAY, HOUR, MINUTE, Tilt, TimeParser, Width, Zone};

use crate::support::{assert_mentions, at, for_seeds};

#[test]
fn buckets_tile_time_and_nest_in_every_zone() {
    let widths = [
        Width::Fixed(15 * MINUTE),
        Width::Fixed(HOUR),
        Width::Fixed(6 * HOUR),
        Width::Fixed(DAY),
        Width::Months(1),
        Width::Months(12),
    ];
    // Changes at midnight, of half an hour, and of a whole day; and ordinary ones.
    let changes = [
        (Zone::America__Havana, "2023-11-05"),
        (Zone::America__Sao_Paulo, "2018-11-04"),
        (Zone::America__Sao_Paulo, "2019-02-17"),
        (Zone::America__St_Johns, "2006-10-29"),
        (Zone::Australia__Lord_Howe, "2024-04-06"),
        (Zone::Pacific__Apia, "2011-12-30"),
        (Zone::Asia__Kathmandu, "1986-01-01"),
        (Zone::Europe__London, "2024-03-31"),
        (Zone::UTC, "1969-12-31"),
    ];
    for_seeds(300, |random| {
        let (zone, day) = random.choice(changes).unwrap();
        let time = at(day) + random.i64(-DAY..2 * DAY);
        for pair in widths.windows(2) {
            let [fine, coarse] = [pair[0], pair[1]].map(|width| width.bucket(time, zone));
            assert!(fine.contains(&time) && coarse.start <= fine.start && fine.end <= coarse.end, "{zone} {pair:?}");
            assert_eq!(
                [fine.start, fine.end - 1].map(|edge| pair[0].bucket(edge, zone)),
                [fine.clone(), fine.clone()],
                "{zone} {pair:?}"
            );
            assert_eq!(pair[0].bucket(fine.end, zone).start, fine.end);
        }
    });
}

#[test]
fn buckets_follow_the_local_calendar() {
    let chicago = |width: Width, time| width.bucket(at(time), Zone::America__Chicago);
    assert_eq!(chicago(Width::Fixed(DAY), "2022-11-06 12:00"), at("2022-11-06 05:00")..at("2022-11-07 06:00"));
    assert_eq!(chicago(Width::Fixed(DAY), "2022-03-13 12:00"), at("2022-03-13 06:00")..at("2022-03-14 05:00"));
    assert_eq!(chicago(Width::Fixed(HOUR), "2022-11-06 07:30"), at("2022-11-06 07:00")..at("2022-11-06 08:00"));
    assert_eq!(chicago(Width::Fixed(7 * DAY), "2024-01-04 12:00"), at("2024-01-01 06:00")..at("2024-01-08 06:00"));
    assert_eq!(chicago(Width::Months(3), "2024-02-29 12:00"), at("2024-01-01 06:00")..at("2024-04-01 05:00"));
}

#[test]
fn a_tilt_is_read_or_its_mistake_is_named() {
    assert_eq!(
        "10 Seconds for 2 hours,1 day for 3 months , 1 quarter".parse::<Tilt>().unwrap().to_string(),
        "10 seconds for 2 hours, 1 day for 3 months, 3 months"
    );
    for (tilt, named) in [
        ("", "not a level"),
        ("1 fortnight", "not a unit"),
        ("0 days", "whole number"),
        ("7 minutes", "neither divides a day"),
        ("1 day for 9 days, 1 hour", "fine to coarse"),
        ("1 week for 1 year, 1 month", "does not divide"),
        ("1 hour, 1 day for 9 days", "at least as long"),
        ("11 years", "at most"),
    ] {
        assert_mentions(&tilt.parse::<Tilt>().unwrap_err().to_string(), named);
    }
}

#[test]
fn times_are_read_in_their_usual_spellings() {
    let (mut parser, noon) = (TimeParser::standard(Zone::Europe__Berlin), 1_709_294_400_000_000);
    for (text, expected) in [
        ("2024-03-01T12:00:00Z", Some(noon)),
        ("2024-03-01T12:00:00.25z", Some(noon + 250_000)),
        ("2024-03-01T12:00:00.123456789Z", Some(noon + 123_456)),
        ("2024-03-01T12:00:60Z", Some(noon + MINUTE - 1)),
        ("2024-03-01T12:00", Some(noon - HOUR)),
        ("2024-03-01 17:30:00+05:30", Some(noon)),
        ("2024-03-01 07:00:00 -0500", Some(noon)),
        ("2024-03-01 12:00:00 UTC", Some(noon)),
        ("2024/3/1 9:00", Some(noon - 4 * HOUR)),
        ("2024-03-01", Some(noon - 13 * HOUR)),
        ("2024-03-01T12:00:00Zx", None),
        ("2024-02-30 12:00", None),
        ("2024-03-01 24:00", None),
        ("01/03/2024", None),
        ("1709294400", None),
    ] {
        assert_eq!(parser.parse(text.as_bytes()), expected, "{text}");
    }
    let formatted =
        |format, text: &str| TimeParser::with_format(Zone::Europe__Berlin, format).unwrap().parse(text.as_bytes());
    assert_eq!(formatted("%d/%m/%Y %H:%M", "1/3/2024 13:00"), Some(noon));
    assert_eq!(formatted("%d.%m.%Y", "01.03.2024"), Some(noon - 13 * HOUR));
    assert_eq!(formatted("%d/%b/%Y:%H:%M:%S %z", "01/Mar/2024:07:00:00 -0500"), Some(noon));
    assert_eq!(formatted("%d/%m/%Y", "03/13/2024"), None);
}
